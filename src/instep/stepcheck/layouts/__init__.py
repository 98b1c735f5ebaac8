"""Models that are spread over ranks: where each part belongs, and traces in which every rank has the whole."""
