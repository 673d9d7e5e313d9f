from egmodel.training.recipes import CPU_BATCH_SIZE, RECIPES


def test_lr_multiplier_warms_up_and_decays():
    recipe = RECIPES["compact"]
    multipliers = [recipe.get_lr_multiplier(step) for step in range(recipe.steps)]
    assert multipliers.index(max(multipliers)) == round(recipe.warmup_fraction * recipe.steps)
    assert 0 < multipliers[0] < 0.01 and 0 < multipliers[-1] < 0.01


def test_cpu_limits_the_batch_size_and_never_raises_it():
    assert RECIPES["compact"].for_device("cpu").batch_size == CPU_BATCH_SIZE
    assert RECIPES["compact"].for_device("cuda") == RECIPES["compact"]
    assert RECIPES["paper"].for_device("cpu") == RECIPES["paper"]
