"""The stored spelling of Python names. Users' models and exports contain the values, so a value never changes.

To rename a class or a field, change its key here. A name that is not listed, such as an extension's, is stored as is.
"""

# Encoder class -> the name that is hashed into an export's file names and into cache keys.
ENCODER_NAMES = {
    "ContrastiveBackbone": "Backbone",
    "BrivlBackbone": "Brivl",
    "ClozeEncoder": "ClozeEncoder",
    "InstructedEncoder": "InstructedEncoder",
    "MeanPooledBackbone": "PlainBackbone",
    "SentenceEncoder": "SentenceEncoder",
    "SentenceTransformerEncoder": "SentenceTransformerEncoder",
    "EntailmentEncoder": "VerdictEncoder",
}

# Class -> attribute -> stored key. A subclass inherits the entries of its base classes.
ATTRIBUTE_KEYS = {
    # Tensor keys.
    "CentroidHead": {
        "terms": "terms",
        "idf": "idf",
        "centroid_data": "centroid_data",
        "centroid_indices": "centroid_indices",
        "centroid_indptr": "centroid_indptr",
    },
    "ClassVectorHead": {"class_vectors": "classes", "center": "centre", "prompts": "prompts"},
    "KnownLabels": {"fingerprints": "fingerprints", "class_indices": "class_indices"},
    "MultilabelCalibrator": {
        "top_score_weight": "rivalry",
        "slope": "slope",
        "intercept": "intercept",
        "threshold": "threshold",
        "confidence_exponent": "power",
    },
    "ClassCentroids": {"vectors": "centres", "thresholds": "least"},
    "OutOfScopeDetector": {"weights": "weights", "in_scope_quantiles": "good", "out_of_scope_embeddings": "others"},
    "StudentHead": {
        "word_hashes": "words",
        "word_vectors": "vectors",
        "center": "centre",
        "landmarks": "anchors",
        "landmark_weights": "anchor_weights",
        "lexical_terms": "lexical_terms",
    },
    "TermHead": {"terms": "terms", "idf": "idf", "weights": "weights", "bias": "bias"},
    "MultiviewHead": {
        "centers": "centre",
        "background_centers": "ordinary",
        "view_weights": "views",
        "weights": "weights",
        "bias": "bias",
        "support_vectors": "rows",
        "dual_coefficients": "row_weights",
        "term_weights": "term_weights",
    },
    # The first component of a fine-tuned parameter's name.
    "TrainableNetwork": {"model": "model"},
    "PromptEncoderNetwork": {"prompt": "prompt", "lstm": "lstm", "mlp": "mlp"},
    # JSON keys of an export's token template files.
    "TokenTemplate": {
        "prefix_ids": "before",
        "suffix_ids": "after",
        "pad_id": "pad",
        "max_length": "context",
        "lowercase": "lower",
        "pads_to_max_length": "fixed",
        "truncates": "truncates",
        "adjacent_text": "neighbours",
    },
    "AdjacentText": {"left": "left", "right": "right", "left_ids": "left_tokens", "right_ids": "right_tokens"},
}


def get_encoder_name(encoder_class: type) -> str:
    """Return the stored name. It is not inherited, because a subclass computes different vectors."""
    return ENCODER_NAMES.get(encoder_class.__name__, encoder_class.__name__)


def get_stored_key(owner: type, attribute: str) -> str:
    """Return the key under which `attribute` of the class `owner` is stored."""
    mappings = (ATTRIBUTE_KEYS.get(base.__name__, {}) for base in owner.__mro__)
    return next((mapping[attribute] for mapping in mappings if attribute in mapping), attribute)
