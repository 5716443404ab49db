"""A launch from flags to report: study files, progress and the summary."""
