model:
  class_path: PPO
  init_args:
    total_timesteps: 100_000
    recurrent: lstm
    recurrent_size: 64
    sequence_length: 8
    n_steps: 64
    batch_size: 128
    gamma: 0.96
    gae_lambda: 0.9
    net_arch: [64, 64]
data:
  env: lit_rl/Pendulum-v0
  env_kwargs: {velocities: false}
