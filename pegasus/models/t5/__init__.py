"""T5: its model, and its names and settings in transformers and CTranslate2."""
