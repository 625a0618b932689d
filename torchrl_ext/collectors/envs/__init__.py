"""How a group of envs is stepped."""
