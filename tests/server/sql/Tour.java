import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.math.BigDecimal;
import java.sql.*;
import java.time.Instant;
import java.util.*;

/** Uses a server as a JDBC tool would, and prints each finding as "name=value". */
public class Tour {
  public static void main(String[] arguments) throws Exception {
    try (Connection connection = DriverManager.getConnection(arguments[0])) {
      queries(connection);
      parameters(connection);
      metadata(connection.getMetaData());
      getters(connection.getMetaData());
      updates(connection);
    }
  }

  static void queries(Connection connection) throws SQLException {
    try (Statement statement = connection.createStatement()) {
      show("query", statement.executeQuery("SELECT id, city, fare, day FROM trips ORDER BY id"));
      show("enum", statement.executeQuery("SELECT 'b'::ENUM('a', 'b'), sum(id) FROM trips"));
      show("show", statement.executeQuery("SHOW TABLES"));
      try {
        statement.executeQuery("SELECT * FROM trip");
      } catch (SQLException | RuntimeException error) {
        System.out.println("error=" + error.getMessage().replace('\n', ' '));
      }
    }
  }

  static void parameters(Connection connection) throws SQLException {
    String sql = "SELECT id FROM trips WHERE id >= ? AND city LIKE ? AND fare < ? AND day = ?"
        + " AND seen = ? LIMIT ?";
    try (PreparedStatement statement = connection.prepareStatement(sql)) {
      for (String city : List.of("s%", "x%")) {
        statement.setLong(1, 1);
        statement.setString(2, city);
        statement.setBigDecimal(3, new BigDecimal("10.51"));
        statement.setDate(4, java.sql.Date.valueOf("2026-03-01"));
        statement.setTimestamp(5, Timestamp.from(Instant.parse("2026-03-01T12:00:00.005Z")));
        statement.setInt(6, 5);
        show("parameters " + city, statement.executeQuery());
      }
    }
  }

  static void metadata(DatabaseMetaData about) throws SQLException {
    System.out.println("product=" + about.getDatabaseProductName());
    System.out.println("outer joins=" + about.supportsFullOuterJoins());
    System.out.println("transactions=" + about.supportsTransactions());
    show("catalogs", about.getCatalogs());
    show("schemas", about.getSchemas());
    show("table types", about.getTableTypes());
    show("tables", about.getTables(null, null, "tr%", null), "TABLE_SCHEM", "TABLE_NAME");
    show("columns", about.getColumns("hudi", "default", "trips", "%"), "COLUMN_NAME", "DATA_TYPE");
    show("fare", about.getColumns(null, null, "trips", "fare"), "COLUMN_SIZE", "DECIMAL_DIGITS");
    show("views", about.getTables(null, null, "%", new String[] {"VIEW"}), "TABLE_NAME");
    show("described", about.getColumns(null, "shop", "%", "%"), "TABLE_NAME", "COLUMN_NAME",
        "TYPE_NAME", "COLUMN_SIZE", "IS_NULLABLE", "REMARKS");
    show("key of any schema", about.getPrimaryKeys(null, null, "items"), "TABLE_SCHEM", "PK_NAME");
    System.out.println("keywords=" + about.getSQLKeywords().contains("QUALIFY"));
    show("keys", about.getPrimaryKeys(null, "default", "trips"), "COLUMN_NAME", "KEY_SEQ");
    show("imported", about.getImportedKeys(null, null, "trips"));
    show("exported", about.getExportedKeys(null, null, "trips"));
    show("crossed", about.getCrossReference(null, null, "trips", null, null, "trips"));
  }

  /** A getter fails if the server left out the fact behind it, or gave it another type. */
  static void getters(DatabaseMetaData about) throws IllegalAccessException {
    List<String> failed = new ArrayList<>();
    for (Method method : DatabaseMetaData.class.getMethods()) {
      Class<?> type = method.getReturnType();
      if (method.getParameterCount() == 0 && (type.isPrimitive() || type == String.class)) {
        try {
          method.invoke(about);
        } catch (InvocationTargetException error) {
          failed.add(method.getName() + ": " + error.getCause());
        }
      }
    }
    System.out.println("failed getters=" + failed);
  }

  static void updates(Connection connection) throws SQLException {
    try (Statement statement = connection.createStatement();
        PreparedStatement insert =
            connection.prepareStatement("INSERT INTO trips (id, city, fare) VALUES (?, ?, ?)");
        PreparedStatement update =
            connection.prepareStatement("UPDATE trips SET fare = ? WHERE id > ?")) {
      for (long id = 3; id <= 5; id++) {
        insert.setLong(1, id);
        insert.setString(2, "rome");
        insert.setBigDecimal(3, new BigDecimal("1.00"));
        insert.addBatch();
      }
      System.out.println("inserted=" + Arrays.stream(insert.executeBatch()).sum());
      update.setBigDecimal(1, new BigDecimal("2.50"));
      update.setLong(2, 3);
      System.out.println("updated=" + update.executeUpdate());
      System.out.println("deleted=" + statement.executeUpdate("DELETE FROM trips WHERE id < 3"));
      String once = "/* hudi_request_id = 'tour' */ UPDATE trips SET fare = fare + 1 WHERE id = 3";
      System.out.println("repeated=" + statement.executeUpdate(once) + statement.executeUpdate(once));
      show("left", statement.executeQuery("SELECT id, fare FROM trips ORDER BY id"));
    }
  }

  static void show(String name, ResultSet rows, String... columns) throws SQLException {
    List<String> lines = new ArrayList<>();
    try (rows) {
      while (rows.next()) {
        List<String> values = new ArrayList<>();
        int count = columns.length > 0 ? columns.length : rows.getMetaData().getColumnCount();
        for (int n = 0; n < count; n++) {
          values.add(columns.length > 0 ? rows.getString(columns[n]) : rows.getString(n + 1));
        }
        lines.add(String.join(",", values));
      }
    }
    System.out.println(name + "=" + String.join(";", lines));
  }
}
