"""The `visual_prompts` pipeline: invert class names into visual prompts (Algorithm 1)."""
