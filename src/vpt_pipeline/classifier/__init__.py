"""Training, persistence and inference of a classifier. The CLI, `FewShotClassifier` and Kedro all call it."""
