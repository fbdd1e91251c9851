"""The node that classifies a table with a saved model."""

import logging
from pathlib import Path

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.table_inference import predict_table
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile

logger = logging.getLogger(__name__)


def classify_table(model: Model, table_path: str, settings: Settings) -> str:
    """Stream the rows of `table_path`, with their predictions, to `settings.out`, and return that path."""
    if not table_path:
        raise VptError("The predict pipeline requires `table`. Pass --params table=FILE,model=DIRECTORY,out=FILE.")
    if settings.task.lost_share is not None:
        model = model.with_false_rejection_rate(settings.task.lost_share)
    table_file = TableFile(Path(table_path), settings.sheet, settings.encoding)
    output = Output(Path(settings.out), "predict", settings.force, "force=true")
    counts = predict_table(model, table_file, output, settings.columns.text)
    logger.info("%s Wrote %s.", counts, settings.out)
    return settings.out
