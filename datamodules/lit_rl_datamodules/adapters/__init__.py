"""Each way of running environments, behind the one interface `Envs`."""
