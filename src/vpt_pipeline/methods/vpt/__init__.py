"""Visual prompt tuning (VPT), the paper's method.

Algorithm 1, visual prompt generation: `inversion.invert_class_names`
Algorithm 2, prompt tuning:            `tuning.tune_prompts`
Equation 1, the class prompt:          `tuning.ClassPrompts`
Equations 2 to 5:                      `equations`

Shapes are written with M classes, N prompt tokens, n texts and embedding dimension d.
"""
