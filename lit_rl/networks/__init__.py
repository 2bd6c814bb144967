"""The parts that policies and critics are made of. None of them knows an algorithm."""
