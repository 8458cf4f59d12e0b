"""Shadow billing: another biller's invoices against ours, and why they differ."""
