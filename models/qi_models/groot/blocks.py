from qi_models.layers.blocks import *  # noqa: F403
