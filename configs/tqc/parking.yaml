# It needs `pip install highway-env`.
model:
  class_path: TQC
  init_args:
    total_timesteps: 100_000
    hindsight: true
    learning_rate: {kind: linear, start: 1.5e-3, end: 1e-4}
    batch_size: 512
    gamma: 0.98
    tau: 0.02
    ent_coef: auto_0.1
    normalize_observations: true
    layer_norm: true
    net_arch: [512, 512, 512]
data:
  env: highway_env:parking-v0
  num_envs: 4
