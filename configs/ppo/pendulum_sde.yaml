model:
  class_path: PPO
  init_args:
    total_timesteps: 100_000
    gamma: 0.98
    use_sde: true
    sde_sample_freq: 4
    log_std_init: -1.5
data:
  env: Pendulum-v1
