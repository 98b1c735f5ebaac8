"""The step check: experiments, their measurement, and the rules that name a cause. It holds no wording."""
