"""Model families, and the layers they share. `qi_models.registry` opens a model by name."""
