# It needs `pip install highway-env`.
model:
  class_path: TQC
  init_args:
    total_timesteps: 100_000
    hindsight: true
    learning_rate: {kind: linear, start: 1.5e-3, end: 1e-4}
    batch_size: 256
    gamma: 0.98
    n_steps: 2
    n_quantiles: 10
    top_quantiles_to_drop_per_net: 1
    tau: 0.02
    ent_coef: auto_0.1
    normalize_observations: true
    layer_norm: true
    net_arch: [128, 128, 128]
data:
  env: highway_env:parking-v0
  num_envs: 4
