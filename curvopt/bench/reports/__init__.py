"""Progress, tables and plots. Names are shown as text, never read as markup."""
