"""Settings, errors and the basics that every layer shares. Imports no torch."""
