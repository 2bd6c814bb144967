"""TEMPORARY"""

from lit_rl.checkpoints.format import Checkpoint


def algorithm_class(checkpoint, wanted, base):
    from lit_rl.core.loading import class_to_load

    return class_to_load(Checkpoint(checkpoint), wanted, True)


def task_changes(checkpoint, task):
    training, evaluation = task.changes(Checkpoint(checkpoint).header, Checkpoint(checkpoint).data_arguments)
    return training + evaluation
