model:
  class_path: PPO
  init_args:
    total_timesteps: 200_000
data:
  env: Pendulum-v1
