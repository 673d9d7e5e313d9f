"""Training in plain PyTorch: recipes, augmentation, losses, optimizers and distillation."""
