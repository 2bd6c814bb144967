model:
  class_path: PPO
  init_args:
    total_timesteps: 100_000
    recurrent: lstm
    recurrent_size: 64
    sequence_length: 16
    n_steps: 64
    gamma: 0.98
    net_arch: [64]
data:
  env: lit_rl/CartPole-v0
  env_kwargs: {velocities: false}
