# One recipe for any task with a bounded Box of actions. Give it `--data.env`, and more steps if you have the time.
model:
  class_path: TQC
  init_args:
    total_timesteps: 700_000
    learning_rate: {kind: linear, start: 2e-3, end: 1e-4}
    # A short horizon finds a good gait sooner, and a long one keeps an agent from risking a fall for speed.
    gamma: {kind: cosine, start: 0.99, end: 0.996, end_fraction: 0.8}
    learning_starts: 5000
    batch_size: 128
    n_steps: 2
    tau: 0.02
    policy_delay: 2
    ent_coef: auto_0.1
    n_quantiles: 10
    top_quantiles_to_drop_per_net: 1
    normalize_observations: true
    layer_norm: true
    net_arch: [128, 128]
data:
  num_envs: 8
