model:
  class_path: SAC
  init_args:
    total_timesteps: 1_000_000
    learning_rate: 3e-4
    learning_starts: 10_000
    batch_size: 256
    net_arch: [256, 256]
data:
  env: HalfCheetah-v5
