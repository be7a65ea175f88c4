"""What is measured: shapes, models, baselines, and the cases that each size of run takes."""
