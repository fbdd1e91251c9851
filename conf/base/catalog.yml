# pipelines/config_loader.py defines the ${globals:...} values. Each of `keys.*` is a directory that names the dataset
# and has a hash of all that determines its contents, so runs with different settings or data never share a path.

# Kedro-Viz draws four layers, because each one shrinks the labels of the fitted graph. It previews `last_run`.
_raw: &raw {kedro-viz: {layer: raw}, last_run: "${globals:last_run}"}
_primary: &primary {<<: *raw, kedro-viz: {layer: primary}}
_models: &models {<<: *raw, kedro-viz: {layer: models}}
_reporting: &reporting {<<: *raw, kedro-viz: {layer: reporting}}
# An `intermediate` dataset's file has mode 600. MLflow does not log it, and a study keeps it in memory.
_examples: &examples {<<: *primary, intermediate: true}
_features: &features {<<: *models, intermediate: true}

# The kedro-datasets classes write in place. The wrapper makes them write a temporary file, and renames it.
_atomic: &atomic {type: vpt_pipeline.datasets.base.AtomicWrapper}
_parquet: &parquet {<<: *atomic, dataset: {type: pandas.ParquetDataset}}
_png: &png {<<: *atomic, dataset: {type: pillow.ImageDataset}}
_json: &json
  <<: *atomic
  dataset:
    type: json.JSONDataset
    save_args: {ensure_ascii: false}
    fs_args: {open_args_load: {mode: r, encoding: utf-8}, open_args_save: {encoding: utf-8}}
_memory: &memory {type: MemoryDataset, copy_mode: assign}

settings:
  type: vpt_pipeline.datasets.inputs.SettingsDataset
  content: ${globals:settings}
  metadata: *raw

raw_files:
  type: vpt_pipeline.datasets.inputs.RawFilesDataset
  filepath: ${globals:source.path}
  content: ${globals:source.spec}
  metadata: *raw

corpus:
  <<: *parquet
  filepath: data/02_intermediate/${globals:keys.corpus}/corpus.parquet
  metadata: *examples

class_names:
  <<: *json
  filepath: data/02_intermediate/${globals:keys.corpus}/class_names.json
  metadata: *examples

splits:
  <<: *parquet
  filepath: data/03_primary/${globals:keys.corpus}/splits.parquet
  metadata: *examples

test_set:
  <<: *parquet
  filepath: data/03_primary/${globals:keys.test_set}/test_set.parquet
  metadata: *examples

shots:
  <<: *parquet
  filepath: data/03_primary/${globals:keys.trial}/shots.parquet
  metadata: *examples

"{stage}_featurizer":
  type: vpt_pipeline.datasets.features.FeaturizerDataset
  filepath: data/04_feature/${globals:keys.trial}/{stage}_featurizer.json
  settings: ${globals:quoted_settings}
  metadata: *features

visual_prompts:
  type: vpt_pipeline.datasets.artifacts.VisualPromptsDataset
  filepath: data/04_feature/${globals:keys.prompts}/visual_prompts
  versioned: true
  command: ${globals:inversion_command}
  metadata: *models

contact_sheet:
  <<: *png
  filepath: data/04_feature/${globals:keys.inversion}/contact_sheet.png
  metadata: *models

convergence_plot:
  <<: *png
  filepath: data/04_feature/${globals:keys.inversion}/convergence.png
  metadata: *models

shot_embeddings:
  type: vpt_pipeline.datasets.features.EmbeddingsDataset
  filepath: data/05_model_input/${globals:keys.trial}/shot_embeddings.safetensors
  metadata: *features

test_embeddings:
  type: vpt_pipeline.datasets.features.EmbeddingsDataset
  filepath: data/05_model_input/${globals:keys.test_embeddings}/test_embeddings.safetensors
  metadata: *features

model:
  type: vpt_pipeline.datasets.artifacts.ModelDataset
  filepath: data/06_models/${globals:keys.trial}/model
  compute: ${globals:compute}
  versioned: true
  metadata: *models

zero_shot_scores:
  <<: *json
  filepath: data/07_model_output/${globals:keys.report}/zero_shot_scores.json
  metadata: {<<: *reporting, intermediate: true}

test_predictions:
  type: vpt_pipeline.datasets.outputs.SafeCSVDataset
  filepath: data/07_model_output/${globals:keys.report}/predictions.csv
  text_columns: [text, label, prediction, second, third, parent]
  metadata: *reporting

metrics:
  <<: *json
  filepath: data/08_reporting/${globals:keys.report}/metrics.json
  metadata: *reporting

class_scores:
  type: vpt_pipeline.datasets.outputs.SafeCSVDataset
  filepath: data/08_reporting/${globals:keys.report}/class_scores.csv
  text_columns: [class]
  metadata: *reporting

training_curve:
  <<: *png
  filepath: data/08_reporting/${globals:keys.report}/training_curve.png
  metadata: *reporting

confusion_matrix:
  <<: *png
  filepath: data/08_reporting/${globals:keys.report}/confusion_matrix.png
  metadata: *reporting

# The predict pipeline.

chosen_model:
  type: vpt_pipeline.datasets.artifacts.ModelDataset
  filepath: ${globals:model}
  compute: ${globals:compute}
  versioned: ${globals:model_is_versioned}
  metadata: {kedro-viz: {layer: models}}

table_to_label:
  type: vpt_pipeline.datasets.outputs.TablePathDataset
  path: ${globals:tables.table}
  metadata: *raw

predictions:
  type: vpt_pipeline.datasets.outputs.OutputTablePathDataset
  path: ${globals:tables.out}
  metadata: *reporting

# The study pipeline.

study:
  type: vpt_pipeline.datasets.inputs.StudyDataset
  content: ${globals:study.content}
  metadata: *raw

tracked_run: {<<: *memory, metadata: *raw}   # the current MLflow run, which MlflowHook saves
dataset_statistics: {<<: *memory, metadata: *primary}
study_plan: {<<: *memory, metadata: *primary}
unsaved_model: {<<: *memory, metadata: *models}
cell_results: {<<: *memory, metadata: *reporting}
cell_failures: {<<: *memory, metadata: *reporting}
cell_result: {<<: *memory, metadata: *reporting}

study_report:
  type: vpt_pipeline.datasets.outputs.StudyReportDataset
  filepath: ${globals:study.out}
  metadata: *reporting
