"""What serving never imports: the doctor, the load tester, the demo and the local engine."""
