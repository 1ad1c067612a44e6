"""What a team's CI needs: allowances for single findings, baselines and reports."""
