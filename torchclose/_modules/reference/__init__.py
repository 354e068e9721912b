"""All that a comparison needs of the reference, from the model or from a recording."""
