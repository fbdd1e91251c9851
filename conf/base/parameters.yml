# The default of every setting, for Kedro, the `vpt` command and the Python class. docs/reference/settings.md
# describes each one. Override them with `--params seed=3,inversion.steps=300` in Kedro, or with `--set` in `vpt`.

dataset: demo
data_dir: data/01_raw
split: 0
test_rows: null
seed: 0
k: null

method: vpt
instruction: null
backbone: null
image_encoder: null
alpha: null
prompt_length: null
temperature: null
template: null

# The predict pipeline
model: null
table: null
out: data/07_model_output/predictions.csv
force: false

# Input tables
sheet: null
encoding: null
columns:
  text: null
  label: null
  classes: null

task:
  multi_label: false
  levels: false
  other: null
  lost_share: null
  class_prior: auto

text:
  max_characters: 4000
  strip_markup: true

compute:
  device: auto
  precision: auto
  recheck: 0.25

tower:
  kind: null
  prompt: null
  cache_prompt: null

inversion:
  steps: null
  learning_rate: null
  betas: [0.9, 0.9]
  anneal: true
  image_size: null
  initial_deviation: 3.0
  batch_size: null
  # Departures from the paper
  objective: cosine
  images: 1
  augment: false
  smooth: false

tuning:
  steps: null
  learning_rate: null
  anneal: true
  patience: 30
  batch_size: null
  class_chunk: null
  # Departures from the paper
  optimizer: null
  renormalise: false
  centre: null
  visual: inverted

multiview:
  sentence_encoder: intfloat/multilingual-e5-large-instruct
  prompt: null
  cache_prompt: null
  windows: true
  sentence_pooling: null
  cloze_encoder: null
  cloze_layers: null
  second_encoder: null
  second_prompt: null
  verdict_encoder: null
  views:
    sentence: 1.0
    mask: 0.15
    template: 0.15
    tokens: 0.15
    ending: 0.05
    second: 0.5
    verdict: 0.3
    tower: 0.0
  terms: true
  ridge: 4.0
  name_weight: 1.2
  kernel: null
  self_training: null
  unlabelled_characters: 80000
  unlabelled_weight: 0.3
  search_seconds: 0
  trial_cloze_encoder: google-bert/bert-base-chinese
  trial_second_encoder: sentence-transformers/all-mpnet-base-v2

tfidf:
  longest_ngram: 2
  ridge: 1.0

student:
  texts: 20000
  word_encoder: null
  width: 128
  anchors: 1024
  ridge: 0.4
  most_escalated: 0.2

baselines:
  encoder: google-bert/bert-base-chinese
  max_tokens: 128
  least_steps: 40
  checks: 5

pet:
  epochs: 5
  learning_rate: 0.00002
  batch_size: 16
  masking: 0.15

p_tuning:
  epochs: 5
  learning_rate: 0.00003
  batch_size: 16
  masking: 0.15
  vectors: 8

lm_bff:
  epochs: 3
  learning_rate: 0.00002
  batch_size: 8
  templates: 3
  search_epochs: 0
  demonstrations: 2
  demonstration_tokens: 20
  draws: 1

efl:
  epochs: 2
  learning_rate: 0.00002
  batch_size: 4
  negatives: 3

study:
  scheduler: null
  workers: 2
  seeds: null
  datasets: null
  exhibits: null
  compare: null
  grid: []
  run: true
  out: data/08_reporting/study
