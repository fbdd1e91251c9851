# The paper's settings (its section 4.2), on the public backbone that is most similar to its BriVL. Needs a GPU.
# The paper gives no batch size, step count or temperature for tuning; the temperature here is BriVL's.

backbone: OFA-Sys/chinese-clip-vit-huge-patch14
temperature: 0.07

inversion:
  steps: 2000
  learning_rate: 0.02
  betas: [0.9, 0.999]
  anneal: false
  image_size: 600
  initial_deviation: 1.0

tuning:
  steps: 2000
  learning_rate: 0.00001
  anneal: false
  patience: null
  batch_size: 32

# The paper specifies only the baselines' encoder. The other hyperparameters follow FewCLUE and LM-BFF.
baselines:
  encoder: hfl/chinese-roberta-wwm-ext-large
  max_tokens: 256
  least_steps: 250
  checks: 10
pet: {epochs: 20, learning_rate: 0.00001}
p_tuning: {epochs: 20}
lm_bff: {epochs: 20, learning_rate: 0.00001, templates: 30, search_epochs: 2, demonstrations: 16, draws: 16}
efl: {epochs: 5, negatives: 8}

study:
  workers: 1
  out: data/08_reporting/study-paper
