model:
  class_path: TD3
  init_args:
    total_timesteps: 1_000_000
    learning_rate: 1e-3
    learning_starts: 10_000
    batch_size: 256
    net_arch: [256, 256]
    action_noise: {kind: normal, sigma: 0.1}
data:
  env: HalfCheetah-v5
