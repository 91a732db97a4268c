"""What makes training faster or smaller on a CPU. None of it runs beside a GPU."""
