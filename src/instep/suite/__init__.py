"""The suite file as typed models."""
