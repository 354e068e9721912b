"""DTensor support. Imported only when a DTensor reaches an operator."""
