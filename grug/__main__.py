from grug.cli.main import main

raise SystemExit(main())
