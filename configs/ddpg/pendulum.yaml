model:
  class_path: DDPG
  init_args:
    total_timesteps: 20_000
    learning_rate: {kind: linear, start: 2e-3, end: 2e-4}
    gamma: 0.98
    tau: 0.01
    batch_size: 128
    net_arch: [128, 128]
data:
  env: Pendulum-v1
