"""Knowledge distillation: student selection, pruning, losses and cached teacher outputs."""
