"""The checkpoints that `lit-rl solve --pretrained` names. Each has the config that trained it in `configs/`."""
