"""The default method: frozen sentence embeddings, and a closed-form head with the class names as its prior."""
