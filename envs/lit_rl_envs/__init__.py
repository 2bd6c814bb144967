"""The bundled tasks. Importing this registers their ids; each task's code is imported when it is first made."""

from lit_rl_datamodules import register_task

register_task("lit_rl/CartPole-v0", "lit_rl_envs.control.cartpole:CartPole")
register_task("lit_rl/Pendulum-v0", "lit_rl_envs.control.pendulum:Pendulum")
register_task("lit_rl/TSP-v0", "lit_rl_envs.routing.tsp:TSP")
register_task("lit_rl/CVRP-v0", "lit_rl_envs.routing.cvrp:CVRP")
register_task("lit_rl/Coalition-v0", "lit_rl_envs.coalition.task:Coalition")
register_task("lit_rl/EnergyDispatch-v0", "lit_rl_envs.energy.task:EnergyDispatch")
register_task("lit_rl/Workflow-v0", "lit_rl_envs.workflow.task:Workflow")
