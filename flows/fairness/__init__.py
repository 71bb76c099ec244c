"""Fair Normalizing Flows: encoders whose codes hide a sensitive group."""
