# Mixed actions. No throw affects a later one, so nothing later counts.
model:
  class_path: PPO
  init_args:
    total_timesteps: 50_000
    gamma: 0
    n_steps: 128
data:
  env: lit_rl_envs.control.throw:Throw
