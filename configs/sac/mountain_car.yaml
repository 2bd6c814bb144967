# Independent noise cancels out before the car has climbed, so this keeps gSDE's for 32 steps.
model:
  class_path: SAC
  init_args:
    total_timesteps: 50_000
    use_sde: true
    log_std_init: -2
    learning_starts: 0
    train_freq: 32
    gradient_steps: 8
    n_steps: 5
    gamma: 0.9999
    tau: 0.02
    ent_coef: 0.1
    net_arch: [64, 64]
data:
  env: MountainCarContinuous-v0
