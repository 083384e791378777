"""The forms of a decision: validated requests and questions, results, and calibration files. It knows no model."""
