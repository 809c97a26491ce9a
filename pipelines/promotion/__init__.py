"""Moving the `champion` alias: through the gates, or back."""
