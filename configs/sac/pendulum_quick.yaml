# Too short to be worth compiling.
model:
  class_path: SAC
  init_args:
    total_timesteps: 8_000
    learning_rate: {kind: linear, start: 3e-3, end: 5e-4}
    learning_starts: 200
    n_steps: 3
    gamma: 0.98
    tau: 0.02
    ent_coef: auto_0.2
    batch_size: 128
    net_arch: [64, 64]
data:
  env: Pendulum-v1
  eval_every: 1000
