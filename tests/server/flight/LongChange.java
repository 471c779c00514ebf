import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.Statement;

/** Runs one SQL change through JDBC, and prints its count. The arguments are a URL and the SQL. */
public class LongChange {
  public static void main(String[] arguments) throws Exception {
    try (Connection connection = DriverManager.getConnection(arguments[0]);
        Statement statement = connection.createStatement()) {
      System.out.println(statement.executeUpdate(arguments[1]));
    }
  }
}
