# The paper's settings. Its wide critics are meant for a GPU.
model:
  class_path: CrossQ
  init_args:
    total_timesteps: 50_000
    learning_starts: 5000
    net_arch: {pi: [256, 256], qf: [2048, 2048]}
data:
  env: HalfCheetah-v5
