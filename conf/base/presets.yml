# Named groups of settings, for `vpt fit --preset` and FewShotClassifier(preset=...).

fast:                     # distils a student if there are enough unlabelled texts, and otherwise uses this encoder
  multiview: {sentence_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}

best:                     # nine minutes of search, which leaves one of the ten for the final fit
  multiview: {search_seconds: 540}
