from fusedops.cli import main

raise SystemExit(main())
